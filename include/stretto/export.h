#pragma once

#define STRETTO_API __attribute__((visibility("default")))
