"""``uniorch simulate``: its flags, its report and its plot.

It calls HHEM's ``simulation`` directly, with no service, and imports no other command.
"""
