"""What a pivot says of a factorisation, as a share of its diagonal entry."""

# Cholesky has about three digits left.
FEW_DIGITS = 1e-13
# The graph may be undetermined. In float32 the noise in J lifts a zero pivot well above float64's.
SUSPICIOUS = 1e-8
# A constraint's weighted row has this much more curvature than the cost around it, and lowers the
# pivots' shares by as much. More closes its gap in fewer rounds, and loses more digits.
PENALTY_RATIO = 1e6
# A variable whose cost is below this share of a typical one's is weighted as if it were that.
LEAST_CURVATURE = 1e-3
