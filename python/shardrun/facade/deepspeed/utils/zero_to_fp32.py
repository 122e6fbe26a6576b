from shardrun.integrations.refusals import missing_from
from shardrun.integrations.zero_to_fp32 import (
    convert_zero_checkpoint_to_fp32_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
    get_model_state_file,
    get_model_state_files,
    get_optim_files,
    load_state_dict_from_zero_checkpoint,
    main,
)

__getattr__ = missing_from(__name__)

if __name__ == "__main__":
    main()
