"""What a worker needs in order to go from one attempt to the next.

It joins each attempt's ``world``, keeps its ``supplies`` and a ``journal`` of its steps throughout, has a ``reporter``
for each, and sorts the ``failures`` that end one. It never imports the session.
"""
