"""From a dying process to words on a screen: capture, classify, group, render."""
