"""The searches behind the branch-parallel and cost-based strategies."""
