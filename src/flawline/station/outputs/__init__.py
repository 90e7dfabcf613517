"""Result outputs, and the dispatcher that delivers results to them."""
