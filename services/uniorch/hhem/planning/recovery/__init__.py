"""Planning for faults: who keeps whose state, and the plan for the devices that are left or have come."""
