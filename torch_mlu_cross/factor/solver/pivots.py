"""What a pivot says of a factorisation, as a share of its diagonal entry."""

# Cholesky has about three digits left.
FEW_DIGITS = 1e-13
# The graph may be undetermined. In float32 the noise in J lifts a zero pivot well above float64's.
SUSPICIOUS = 1e-8
