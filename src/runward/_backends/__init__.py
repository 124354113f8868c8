"""Where attempts execute: one module for each backend."""
