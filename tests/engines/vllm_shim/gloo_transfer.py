"""vLLM's own routes for streamed weights, with gloo in NCCL's place: `--weight-transfer-config.backend gloo`."""

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine


class GlooTransfer(NCCLWeightTransferEngine):
    def init_transfer_engine(self, init_info):
        store = dist.TCPStore(init_info.master_address, init_info.master_port, init_info.world_size)
        self._group = dist.ProcessGroupGloo(store, init_info.rank_offset, init_info.world_size)

    def receive_weights(self, update_info):
        for name, dtype, shape in zip(update_info.names, update_info.dtype_names, update_info.shapes, strict=True):
            weight = torch.empty(shape, dtype=getattr(torch, dtype))
            self._group.broadcast(weight, 0).wait()
            self.model.load_weights([(name, weight)])

    def shutdown(self):
        self._group = None


WeightTransferEngineFactory.register_engine("gloo", GlooTransfer)
