"""One pure function from a planning graph to a priced plan, and the contract that strategies meet."""
