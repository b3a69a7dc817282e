QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
from kgen.errors import ModelError
from kgen.llm.checkpoints.tensors import StoredTensor


def read_scheme(folder, config, others):
    if any(config.get(key) for key in QUANTIZATION_KEYS) or any(others.values()):
        raise ModelError(f"{folder} is quantized in a way that kgen does not read")
    return lambda arrays: {name: StoredTensor.of_array(name, array) for name, array in arrays.items()}
