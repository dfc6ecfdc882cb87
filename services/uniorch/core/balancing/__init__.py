"""What all share that follow devices' speeds: the head, replicas of inference, and `balance_trainer`."""
