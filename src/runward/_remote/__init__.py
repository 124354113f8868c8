"""Runs on another host: starting them over SSH, and mirroring what readers need of them."""
