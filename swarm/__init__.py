"""How peers find and reach each other: libp2p streams, the DHT, claims and heartbeats."""
