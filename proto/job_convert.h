#pragma once

#include <shardrun/v1/job.pb.h>

#include "proto/job_status.h"

namespace shardrun::protocol {

v1::Fault encode(const Fault& fault);

v1::JobStatus encode(const JobStatus& status);
JobStatus decode(const v1::JobStatus& message);

}  // namespace shardrun::protocol
