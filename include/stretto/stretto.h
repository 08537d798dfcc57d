#pragma once

#include "stretto/error.h"
#include "stretto/group.h"
#include "stretto/store.h"
#include "stretto/stream.h"
#include "stretto/types.h"
#include "stretto/work.h"
