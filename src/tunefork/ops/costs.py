"""What a prompt's row costs, from the plan alone."""

import math
from dataclasses import dataclass

from tunefork.ops.nodes import Attention, Experts, MatMul
from tunefork.ops.plan import Plan, ancestry


@dataclass(frozen=True)
class Costs:
    doubling_depth: int  # where attention takes as many multiplications as all else

    @classmethod
    def of(cls, plan: Plan) -> "Costs":
        fixed = by_depth = 1
        for op in ancestry(plan.state_writes):
            if isinstance(op, MatMul | Experts):
                uses = op.route.active if isinstance(op, Experts) else 1
                fixed += uses * sum(math.prod(weight.shape[-2:]) for weight in op.weights)
            elif isinstance(op, Attention):
                fixed += 2 * op.width * op.cache.window
                by_depth += 0 if op.cache.window else 2 * op.width
        return cls(max(1, fixed // by_depth))
