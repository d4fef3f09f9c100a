"""`check_gate` probes any gate for the properties in `moelab.gates.properties`."""

from moelab.gates.checker.check import check_gate
from moelab.gates.checker.report import Report, Row, Verdict

__all__ = ["Report", "Row", "Verdict", "check_gate"]
