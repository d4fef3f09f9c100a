"""From measurements to notebooks: tables, intervals, figures, claims and publishing. Nothing here measures."""

from moelab.lab.study import comparison, plots, standings, tables, targets
from moelab.lab.study.study import Study

__all__ = ["Study", "comparison", "plots", "standings", "tables", "targets"]
