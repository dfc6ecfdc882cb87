"""``uniorch plan``: the command, its text and its plot.

The plan comes through the SDK. The plot plays it with HHEM's ``cost.timeline``, which is a pure function. It imports no
other command.
"""
