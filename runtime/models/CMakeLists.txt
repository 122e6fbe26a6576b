shardrun_library(models
  SOURCES
    bert.cpp distilbert.cpp gpt2.cpp
    description.cpp initial_weights.cpp network.cpp origin.cpp settings.cpp
    activation.cpp attention.cpp autograd.cpp block.cpp composition.cpp dropout.cpp layer_norm.cpp
    products.cpp projections.cpp
  PUBLIC shardrun::base shardrun::torch
  PRIVATE shardrun::checkpoint shardrun::ops)
