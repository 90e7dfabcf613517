"""Detection models: backbones, necks, heads, losses, the table of named models, and checkpoints."""
