"""The parts that decoder-only families have in common, as GGUF names them."""

from tunefork.models import family
from tunefork.models.family import Model, Reader
from tunefork.ops.nodes import Embed, Experts, MatMul, Op, RmsNorm, Route, SwiGlu
from tunefork.weights.checkpoint import Checkpoint


class Decoder(Reader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.layers = self.count("block_count", family.MOST_LAYERS)
        self.width = self.count("embedding_length", family.LARGEST_WIDTH)
        self.heads = self.count("attention.head_count", family.MOST_HEADS)
        self.kv_heads = self.count("attention.head_count_kv", self.heads, self.heads)
        self.head_dim = self.count("attention.key_length", family.LARGEST_HEAD, self.width // self.heads)
        self.epsilon = self.positive("attention.layer_norm_rms_epsilon")
        self.vocabulary = self.rows("token_embd.weight", family.LARGEST_VOCABULARY)
        self.require(
            self.heads % self.kv_heads == 0, f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly"
        )

    def embed(self) -> Op:
        return Embed(self.weight("token_embd.weight", self.vocabulary, self.width))

    def norm(self, x: Op, name: str) -> Op:
        return RmsNorm(x, self.weight(f"{name}.weight", x.width), self.epsilon)

    def linear(self, x: Op, name: str, rows: int) -> Op:
        return MatMul(x, self.weight(f"{name}.weight", rows, x.width))

    def ffn(self, x: Op, at: str, suffix: str = "", width_key: str = "feed_forward_length") -> Op:
        width = self.count(width_key, family.LARGEST_WIDTH)
        hidden = SwiGlu(self.linear(x, f"{at}ffn_gate{suffix}", width), self.linear(x, f"{at}ffn_up{suffix}", width))
        return self.linear(hidden, f"{at}ffn_down{suffix}", x.width)

    def experts(self, x: Op, at: str) -> Op:
        count = self.count("expert_count", family.MOST_EXPERTS)
        width = self.count("expert_feed_forward_length", family.LARGEST_WIDTH)
        active = self.count("expert_used_count", min(count, family.MOST_ACTIVE_EXPERTS))
        gate, up = (self.weight(f"{at}ffn_{name}_exps.weight", count, width, x.width) for name in ("gate", "up"))
        self.require(gate.type == up.type, f"{gate.name} is {gate.type} and {up.name} is {up.type}; they must agree")
        down = self.weight(f"{at}ffn_down_exps.weight", count, x.width, width)
        return Experts(x, Route(self.linear(x, at + "ffn_gate_inp", count), active), gate, up, down)

    def model(self, x: Op) -> Model:
        head = "output" if self.has("output.weight") else "token_embd"
        logits = self.linear(self.norm(x, "output_norm"), head, self.vocabulary)
        self.finish()
        return Model(logits, self.count("context_length", family.LARGEST_CONTEXT))
