"""The inspection loop, its results and rules, the line state, and part and defect tracking."""
