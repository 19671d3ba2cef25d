"""Policy evaluation, with confidence intervals and the optimality gap."""
