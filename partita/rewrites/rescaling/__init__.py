"""Brings a model's values into the range of float16, by factors that are powers of two and so change no digit.

Each tensor gets an exponent, and is computed as its true value times two to that power. `homogeneity` says how an
operator's exponents relate, `ranges` which exponents suit a tensor, and `exponents` chooses them. `scaled_model` then
changes the weights, and adds a Mul where a node needs another exponent than its input has. `rescaler` runs these steps.
"""
