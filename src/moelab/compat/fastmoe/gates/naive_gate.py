"""Plain top-k."""

from torch import Tensor, nn

from moelab.checks import check_count
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.base_gate import BaseGate


class NaiveGate(BaseGate):
    """The k largest logits of the linear layer `gate`, best first, weighted by their softmax. Its loss is 0."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True) -> None:
        super().__init__(num_expert, world_size)
        check_count("d_model", d_model)
        _stages.check_top_k(top_k, self.tot_expert)
        self.gate = nn.Linear(d_model, self.tot_expert, bias=gate_bias)
        self.top_k = top_k

    def forward(self, inp: Tensor, return_all_scores: bool = False) -> tuple[Tensor, ...]:
        """Ids and weights [T, K], and with `return_all_scores` the logits [T, E]. Floats take the dtype of `inp`."""
        scores = _stages.score(self.gate, self._tokens(inp))
        ids = _stages.choose(scores, self.top_k)
        weights = _stages.weigh(scores, ids).to(inp.dtype)
        self.set_loss(scores.logits.new_zeros(1, requires_grad=True))
        if return_all_scores:
            return ids, weights, scores.logits.to(inp.dtype)
        _stages.warn_if_constant(weights)
        return ids, weights

    def _tokens(self, inp: Tensor) -> Tensor:
        """The router's input. A module that a program put in its place may take another width."""
        width = self.gate.in_features if isinstance(self.gate, nn.Linear) else inp.shape[-1]
        return _stages.tokens(inp, self.gate, width)
