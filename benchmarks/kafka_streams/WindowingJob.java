import com.fasterxml.jackson.annotation.JsonIgnoreProperties;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.time.DayOfWeek;
import java.time.LocalDate;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * The windowing job in Kafka Streams. Arguments: BROKER PREFIX STATE_DIR HISTORY ROUTING, as for the Quix job.
 *
 * <p>It validates visits, drops repeated ids, keeps each user's open day and rolling history in cached RocksDB stores
 * with changelogs, and sends a trail when the next day begins. The DSL's windows cannot follow each user's local day,
 * so it uses the Processor API. Like Trailcast, it stores the history as fixed-size records of hashes.
 */
public class WindowingJob {
    /** A non-null {@code history} initializes the user's history with that many visits, and is not a visit. */
    @JsonIgnoreProperties(ignoreUnknown = true)
    public record Event(String user, String id, String poi, String time, List<String> poi_categories,
            List<String> app_categories, Double lat, Double lon, List<Object> history) {}

    public record Visit(String id, String poi, String time, List<String> poi_categories, List<String> app_categories) {}

    public record Trail(String id, String user, String day, int part, boolean weekend, List<Visit> visits) {}

    private static final int RECORD_BYTES = 3 * Long.BYTES;
    private static final ObjectMapper JSON = new ObjectMapper();

    static final class DayWindows extends ContextualProcessor<String, Event, String, Trail> {
        private final int maxHistoryBytes;

        DayWindows(int historyLength) {
            maxHistoryBytes = historyLength * RECORD_BYTES;
        }

        @Override
        public void process(Record<String, Event> record) {
            Event event = record.value();
            KeyValueStore<String, byte[]> histories = context().getStateStore("histories");
            if (event.history() != null) {
                histories.put(event.user(), new byte[event.history().size() * RECORD_BYTES]);
                return;
            }
            byte[] history = Objects.requireNonNullElse(histories.get(event.user()), new byte[0]);
            long idHash = hashText(event.id());
            ByteBuffer records = ByteBuffer.wrap(history);
            for (int offset = 0; offset < history.length; offset += RECORD_BYTES) {
                if (records.getLong(offset) == idHash) {
                    return;
                }
            }
            OffsetDateTime time = OffsetDateTime.parse(event.time());
            int keptBytes = Math.min(history.length, maxHistoryBytes - RECORD_BYTES);
            histories.put(event.user(), ByteBuffer.allocate(keptBytes + RECORD_BYTES)
                    .put(history, history.length - keptBytes, keptBytes)
                    .putLong(idHash).putLong(hashText(event.poi())).putLong(time.toEpochSecond()).array());

            KeyValueStore<String, Trail> openDays = context().getStateStore("open-days");
            LocalDate date = time.toLocalDate();
            String day = date.toString();
            Trail trail = openDays.get(event.user());
            if (trail == null || !trail.day().equals(day)) {
                if (trail != null) {
                    context().forward(record.withValue(trail));
                }
                boolean weekend = date.getDayOfWeek().compareTo(DayOfWeek.SATURDAY) >= 0;
                trail = new Trail(event.user() + "/" + day + "/0", event.user(), day, 0, weekend, new ArrayList<>());
            }
            trail.visits().add(new Visit(event.id(), event.poi(), event.time(),
                    Objects.requireNonNullElse(event.poi_categories(), List.of()),
                    Objects.requireNonNullElse(event.app_categories(), List.of())));
            openDays.put(event.user(), trail);
        }
    }

    /** 64-bit FNV-1a: the 32 bits of {@code String.hashCode} would mistake different ids for duplicates. */
    static long hashText(String text) {
        long hash = 0xcbf29ce484222325L;
        for (int index = 0; index < text.length(); index++) {
            hash = (hash ^ text.charAt(index)) * 0x100000001b3L;
        }
        return hash;
    }

    static <T> Serde<T> createJsonSerde(Class<T> type) {
        return Serdes.serdeFrom((topic, value) -> {
            try {
                return JSON.writeValueAsBytes(value);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }, (topic, bytes) -> {
            try {
                return JSON.readValue(bytes, type);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        });
    }

    public static void main(String[] arguments) {
        String prefix = arguments[1];
        int historyLength = Integer.parseInt(arguments[3]);
        Serde<Event> eventSerde = createJsonSerde(Event.class);
        Serde<Trail> trailSerde = createJsonSerde(Trail.class);
        StreamsBuilder builder = new StreamsBuilder();
        builder.addStateStore(Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore("histories"), Serdes.String(), Serdes.ByteArray()).withCachingEnabled());
        builder.addStateStore(Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore("open-days"), Serdes.String(), trailSerde).withCachingEnabled());
        KStream<String, Event> visits = builder.stream(prefix + "events", Consumed.with(Serdes.String(), eventSerde))
                .filter((key, event) ->
                        event.user() != null && event.id() != null && event.poi() != null && event.time() != null);
        if (!arguments[4].equals("keyed")) {
            visits = visits.selectKey((key, event) -> event.user())
                    .repartition(Repartitioned.with(Serdes.String(), eventSerde).withName("users"));
        }
        visits.process(() -> new DayWindows(historyLength), "histories", "open-days")
                .to(prefix + "trails", Produced.with(Serdes.String(), trailSerde));

        Properties config = new Properties();
        config.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, arguments[0]);
        config.put(StreamsConfig.APPLICATION_ID_CONFIG, prefix + "peer");
        config.put(StreamsConfig.STATE_DIR_CONFIG, arguments[2]);
        // Trailcast's checkpoint interval and cache size.
        config.put(StreamsConfig.COMMIT_INTERVAL_MS_CONFIG, 1000);
        config.put(StreamsConfig.STATESTORE_CACHE_MAX_BYTES_CONFIG, 256L << 20);
        KafkaStreams streams = new KafkaStreams(builder.build(), config);
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}
