"""The outer layer that services share. Nothing a short command imports may import this package."""
