// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

STAND_IN("nvidia-drm", nvidia_modeset_stand_in);
