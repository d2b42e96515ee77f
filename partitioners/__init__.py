"""The ModelPartitioner contract, the plan, its simulator, and the strategies."""
