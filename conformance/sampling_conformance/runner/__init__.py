"""Runs cases on a backend and reports the results.

`case_run` runs one case in this process. The pytest entry calls it directly. The command goes through
`suite_run`, which has `backend_run` hand the cases to worker processes, and then renders the reports.
"""
