"""The run of a training job: its attempts, their steering, and the changes of its devices in place.

Start at ``run``. It imports the rest of ``execution``, which never imports it.
"""
