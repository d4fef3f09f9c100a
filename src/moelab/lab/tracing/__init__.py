"""Tracing the routing of lab models as they train, or of a pretrained model, on held-out text of each domain."""
