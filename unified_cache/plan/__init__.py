"""Chooses pool sizes for a model and a trace.

`planner` leads: it has `search` propose splits and `trials` replay them, and then compares the best
with other launch lines. `verdict` chooses among those, and `result` presents the plan.
"""
