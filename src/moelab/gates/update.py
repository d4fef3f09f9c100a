"""Stage 5, balance, between steps: from the bias and the step's int64 demand to the next bias."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.checks import check_count, check_number
from moelab.gates.counting import Counter
from moelab.gates.pooling import nth_largest
from moelab.gates.score import Scores
from moelab.gates.select import TopK

__all__ = ["BiasUpdate"]


class BiasUpdate(nn.Module):
    """Loss-free balancing: b ← b + rate·sign(mean count − count) after each step (Wang et al. 2024)."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        check_number("bias_rate", rate)
        self.rate = rate

    def forward(self, bias: Tensor, counts: Tensor) -> Tensor:
        return bias.add((counts.sum() - len(counts) * counts).sign(), alpha=self.rate)

    def extra_repr(self) -> str:
        return f"rate={self.rate}"


class BudgetUpdate(BiasUpdate):
    """b ← b + rate·(share/E − the expert's share of all routes) for the first E experts (LongCat-Flash, 2025).

    The identity experts after them keep their bias, so the real ones together settle at `share` of the routes.
    """

    def __init__(self, rate: float, num_experts: int, share: float) -> None:
        super().__init__(rate)
        self.num_experts, self.share = num_experts, share

    def forward(self, bias: Tensor, counts: Tensor) -> Tensor:
        total = counts.sum()
        error = (self.share / self.num_experts - counts[: self.num_experts] / total.clamp(min=1)) * (total > 0)
        return bias + self.rate * F.pad(error, (0, len(bias) - self.num_experts))


class QuantileTopK(TopK):
    """Top-k of z − β, where β = −bias would have balanced the last step (Su 2026, as in Megatron-LM).

    With a the (k+1)-th largest z − β of a token, an expert's candidate is its (⌊kT/E⌋+1)-th largest z − a.
    Give the gate `next_bias` as its update.
    """

    def __init__(self, num_experts: int, top_k: int, decay: float = 0.0) -> None:
        super().__init__(top_k, by_logit=True)
        check_count("top_k of quantile balancing, which needs an expert to spare,", top_k, maximum=num_experts - 1)
        check_number("decay", decay, below=1)
        self.decay = decay
        self.counter = Counter(num_experts + 1, torch.float64)  # the candidates times their tokens, then the tokens
        self.lacks = {"accumulation": "the mean of the micro-batches' quantiles is not the batch's quantile"}

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        if self.training and (scores.logits.shape[0] > 0 or scores.pool is not None):
            logits, num_real = scores.logits.detach(), scores.num_real
            margins = logits - (logits + bias).topk(self.top_k + 1).values[:, -1:]
            margins = scores.real(margins.nan_to_num(-torch.inf), -torch.inf).T
            candidates = nth_largest(margins, self.top_k * scores.total(num_real) // len(bias), scores.pool)
            candidates = torch.where(candidates.abs() < 1e30, candidates, -bias)  # one broken batch must not last
            scores.count(self.counter, F.pad(candidates.double(), (0, 1), value=1) * num_real)
        return super().forward(scores, bias)

    def next_bias(self, bias: Tensor, counts: Tensor) -> Tensor:
        sums, tokens = self.counter.total[:-1], self.counter.total[-1]
        blended = self.decay * bias - (1 - self.decay) * sums / tokens.clamp(min=1)
        return torch.where(tokens > 0, blended - blended.mean(), bias)
