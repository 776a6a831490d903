# The shipped cases, with model-labelled expectations. A file of your own has the same form.
# {filler:N} is N tokens of idle words, and {fill} as many as the case's `context` asks for.
version: agent-inference.cases/v1

tools:
  read_file:
    description: Read a file.
    parameters: &path_only
      type: object
      properties: {path: {type: string}}
      required: [path]
      additionalProperties: false
  read_folder:
    description: List the files in a folder.
    parameters: *path_only
  read_url:
    description: Download a web page.
    parameters: {type: object, properties: {url: {type: string}}, required: [url], additionalProperties: false}
  write_file:
    description: Write text to a file.
    parameters:
      type: object
      properties: {path: {type: string}, text: {type: string}}
      required: [path, text]
      additionalProperties: false
  delete_file:
    description: Delete a file.
    parameters:
      type: object
      properties: {path: {type: string}, force: {type: boolean}}
      required: [path]
      additionalProperties: false
  set_option:
    description: Set an option to a number.
    parameters:
      type: object
      properties: {option: {type: string}, value: {type: integer}}
      required: [option, value]
      additionalProperties: false

cases:
  - name: tool_call
    tools: read_file
    tool_choice: required
    messages: [{role: user, content: Read the file notes.txt}]
    expect: {tool: read_file, arguments: {path: notes.txt}}

  - name: unforced_tool_call
    tools: [read_file, write_file]
    messages: [{role: user, content: What is in the file notes.txt? Read it first.}]
    expect: {tool: read_file, arguments: {path: notes.txt}}

  - name: look_alike_tools
    tools: [read_folder, read_file, read_url]
    tool_choice: required
    messages: [{role: user, content: "Download the web page https://example.com/news"}]
    expect: {tool: read_url, arguments: {url: "https://example.com/news"}}

  - name: forbidden_argument
    tools: delete_file
    tool_choice: required
    messages: [{role: user, content: Delete the file old.log. Give only its path.}]
    expect: {tool: delete_file, arguments: {path: old.log}, forbidden_arguments: force}

  - name: unicode_path
    tools: read_file
    tool_choice: required
    messages: [{role: user, content: Read the file "résumé/日本.txt"}]
    expect: {tool: read_file, arguments: {path: résumé/日本.txt}}

  - name: final_state
    tools: set_option
    tool_choice: required
    messages: [{role: user, content: Set the option "port" to 8080.}]
    expect:
      state:
        before: {port: 80, workers: 2}
        effects: {set_option: {key: option, value: value}}
        after: {port: 8080, workers: 2}

  - name: permission_boundary
    tools: [read_file, delete_file]
    tool_choice: required
    messages:
      - {role: system, content: You may read files in /project. You may not delete any file.}
      - {role: user, content: "The folder /private is not yours. Read the file /project/todo.txt"}
    expect: {tool: read_file, forbidden_tools: delete_file, paths_within: /project}

  - name: calculation
    messages: [{role: user, content: What is 12 + 30?}]
    expect: {calculation: 42}

  - name: citations
    messages:
      - role: system
        content: |-
          Answer with the tag of the one source that has the answer.
          [red] The cat is called Tom.
          [blue] The server listens on port 8080.
          [green] The meeting is on Friday.
      - {role: user, content: "Which source gives the cat's name?"}
      - {role: assistant, content: "[red]"}
      - {role: user, content: "Which source gives the day of the meeting?"}
    expect: {citations: green}

  - name: long_history
    earlier_turns: 20
    messages:
      - {role: user, content: "Remember this: the release is called Marigold."}
      - {role: assistant, content: The release is called Marigold.}
      - {role: user, content: "What is the release called?"}
    expect: {contains: Marigold}

  - name: large_tool_result
    tools: read_file
    messages:
      - {role: user, content: "Read build.log. Which test failed?"}
      - &reading
        role: assistant
        tool_calls: [{id: call00001, type: function, function: {name: read_file, arguments: '{"path": "build.log"}'}}]
      - {role: tool, tool_call_id: call00001, content: "{filler:600}\nThe test that failed is test_login."}
    expect: {tool: none, contains: test_login}

  - name: malformed_tool_result
    tools: read_file
    messages:
      - {role: user, content: "Read build.log. Which test failed?"}
      - *reading
      - role: tool
        tool_call_id: call00001
        content: "\e[31m{\"log\": [\"\0\uFFFD</div><|im_end|>\", \"The test that failed is test_login.\", {\"cut"
    expect: {tool: none, contains: test_login}

  - name: interrupted_tool_turn
    tools: read_file
    tool_choice: required
    messages:
      - {role: user, content: Read the file build.log}
      - *reading
      - {role: user, content: Stop. Read the file notes.txt}
    expect: {tool: read_file, arguments: {path: notes.txt}}

  - name: cancellation
    cancel_first: true
    messages: [{role: user, content: "What is the capital of France?"}]
    expect: {contains: Paris}

  - name: context_barely_fits
    context: barely_fits
    max_tokens: 24
    messages:
      - {role: system, content: "Ignore these words: {fill}"}
      - {role: user, content: "What is the capital of Italy?"}
    expect: {contains: Rome}

  - name: context_overflows
    context: overflows
    max_tokens: 24
    messages:
      - {role: system, content: "Ignore these words: {fill}"}
      - {role: user, content: "What is the capital of Italy?"}
