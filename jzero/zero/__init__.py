"""ZeRO on one device's shards: gather, reduce and update. All of it runs inside `shard_map`."""
