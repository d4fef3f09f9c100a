"""The gates that the others descend from."""

from moelab.gates.balance import FirstChoiceBalanceLoss, ImportanceLoss, LoadLoss
from moelab.gates.capacity import RandomRouting
from moelab.gates.gate import Gate
from moelab.gates.presets.options import GROUPS, Options
from moelab.gates.presets.registry import preset
from moelab.gates.score import NoisySoftmax


@preset()
def topk(options: Options) -> Gate:
    """Plain dropless top-k."""
    return options.gate()


@preset(top_k=1, capacity_factor=1.25, jitter=0.01, renormalize=False)
def switch(options: Options) -> Gate:
    """Switch Transformers (Fedus et al. 2021): one expert, weighted by its probability."""
    return options.gate()


@preset(capacity_factor=1.2)
def gshard(options: Options, *, random_routing: bool = True) -> Gate:
    """GShard (Lepikhin et al. 2020): top-2, where a weak second choice is skipped at random."""
    return options.gate(before_drops=[RandomRouting()] if random_routing else [], balance=FirstChoiceBalanceLoss)


@preset(
    {("score",): "its score is a noisy softmax", (*GROUPS, "bias_rate"): "its load loss models plain top-k"},
    balance_weight=0.0,
)
def noisy_topk(options: Options, *, importance_weight: float = 0.1, load_weight: float = 0.1) -> Gate:
    """The sparsely-gated layer (Shazeer et al. 2017): learned noise, importance and load losses."""
    losses = [ImportanceLoss(importance_weight), LoadLoss(load_weight)]
    return options.gate(score=options.scores(NoisySoftmax), losses=losses)
