#pragma once
#include "cuda_host_narrow.h"

SIM_NARROW(__half, half, 10)
typedef __half half;
typedef __half2 half2;
