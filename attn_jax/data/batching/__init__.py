"""From sequences of tokens to a step's rows: their order, packing, masks and noise."""
