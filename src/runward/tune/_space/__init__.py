"""Search spaces: the domains that users write, and how a config is drawn from them."""
