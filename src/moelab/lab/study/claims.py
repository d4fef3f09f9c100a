"""A notebook's claims: the file that holds them, and what their verdicts mean."""

CLAIMS, PUBLISHED = "claims.json", "published"
PUBLISHED_PROFILE = "gpu"  # whose runs are published
HOLDS, FAILED, NOT_JUDGED = "holds", "FAILED", "not judged"

# How each kind of verdict begins. Any other verdict leaves its claim open.
_KINDS = {
    "failed": (FAILED,),
    "supported": (HOLDS, "met", "reproduced", "better"),
    "contradicted": ("missed", "did not reproduce", "worse"),
    "unjudged": (NOT_JUDGED, "not measured", "needs two seeds"),
}


class ClaimsFailed(AssertionError):
    """A notebook ran to its end and saved its claims, and a mechanism does not hold."""


def kind(verdict: str) -> str:
    """One of "failed", "supported", "contradicted", "open" and "unjudged"."""
    return next((name for name, starts in _KINDS.items() if verdict.startswith(starts)), "open")
