"""The MLX backend. Importing this package does not import MLX."""

from polyaccel.plugin import Framework

FRAMEWORK = Framework(name="mlx", package=__name__, priority=5, install="pip install 'mlx[cpu]'")
