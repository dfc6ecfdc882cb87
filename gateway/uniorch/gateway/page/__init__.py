"""The read-only status page, and the metrics beside it.

It reads through ``proxy`` like any caller, and only the gateway's ``server`` imports it.
"""
