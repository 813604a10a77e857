"""The installed release's half of the replay."""

from unified_cache.releases import interfaces, module

POOLS: interfaces.ReplayPools = module("replay_pools").ReplayPools()
SHARED_POOLS: interfaces.ReplaySharedPools = module("replay_shared_pools").ReplaySharedPools()
BATCHES: interfaces.ReplayBatches = module("replay_batches").ReplayBatches()
Admission: type[interfaces.ReplayAdmission] = module("replay_admission").ReplayAdmission
