"""Says what load a launch line carries, and chooses its pool sizes for a trace.

`planner` leads: it has `capacity` find the load, `search` propose splits and `trials` replay them,
and then compares the best with other launch lines.
`verdict` chooses among those, and `result` presents the plan.
"""
