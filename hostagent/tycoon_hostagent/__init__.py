"""The host agent: auctions one machine's CPUs to real processes, meters them, and claims what they owe."""
