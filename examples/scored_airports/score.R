# The chance that an airport has an IATA code. knn_distance and ref_population hold one vector for each airport.

features <- function(d) {
  data.frame(
    is_international = as.numeric(grepl("International", d$name, fixed = TRUE)),
    elevation = d$elevation,
    km_to_city = vapply(d$knn_distance, min, 0) / 1000,
    people = vapply(d$ref_population, sum, 0)
  )
}

score <- function(d) predict(model, features(d), type = "response")
