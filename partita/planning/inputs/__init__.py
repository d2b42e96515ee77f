"""What planning starts from: the options, the instances, and where each node may run."""
