"""The report: a page with a row for each claim."""

from moelab.lab.study.report.content import of_published, of_run
from moelab.lab.study.report.page import MARKDOWN, PAGE, write_page

__all__ = ["MARKDOWN", "PAGE", "of_published", "of_run", "write_page"]
