"""Generating and scoring, on the stages that training uses. An ``attempt`` puts the parts together.

Each replica's first rank leads it: it takes rows from the ``backlog``, and sends micro-batches along the ``conveyor``.
Rank 0 also keeps the ``results``.
"""
