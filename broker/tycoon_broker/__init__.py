"""The broker: takes jobs durably, paces their bids and sends them to hosts. Hosts set the prices."""
