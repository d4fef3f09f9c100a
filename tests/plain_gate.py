"""A sound gate that uses nothing of moelab but `Routing`. Each method is a place to plant a fault."""

import torch
import torch.nn.functional as F
from torch import nn

from moelab import Routing


class Plain(nn.Module):
    def __init__(self, top_k=2):
        super().__init__()
        self.top_k, self.weight = top_k, nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x, mask=None):
        real = torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask
        with torch.autocast(x.device.type, enabled=False):
            logits, real = self.project(self.clean(x, real)).flatten(0, -2), real.reshape(-1, 1)
            scores = self.score(logits)
            chosen = self.select(scores).masked_fill(~real, -1)
            demand = (chosen[..., None] == torch.arange(8, device=x.device)).sum((0, 1))
            served = self.serve(chosen, real)
            weights = self.weigh(scores.gather(1, chosen.clamp(0, 7))).masked_fill(served < 0, 0)
            losses = {"balance": 8 * (self.mean(scores, real) * demand).sum() / demand.sum().clamp(min=1)}
            self.count(demand, real)
        return Routing(served, weights, logits, demand, losses, coefficients={"balance": 0.01})

    def clean(self, x, real):
        return x.where(real[..., None], 0)

    def project(self, x):
        return F.linear(x.float(), self.weight.float())

    def score(self, logits):
        return logits.softmax(-1)

    def select(self, scores):
        return scores.argsort(dim=-1, descending=True, stable=True)[:, : self.top_k]

    def serve(self, chosen, real):
        return chosen

    def weigh(self, picked):
        return picked

    def mean(self, scores, real):
        return (scores * real).sum(0) / real.sum().clamp(min=1)

    def count(self, demand, real):
        pass
