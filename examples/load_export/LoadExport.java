// Opens what `partita export` wrote, with onnxruntime's Java package and org.json, which Android includes.
// Copy it into your app. It follows onnxruntime's Java API, but Partita's tests neither compile nor run it.

import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.OrtSession.SessionOptions;
import ai.onnxruntime.OrtSession.SessionOptions.OptLevel;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Iterator;
import java.util.Map;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

public final class LoadExport {
  private static final Map<String, OptLevel> LEVELS =
      Map.of(
          "disabled", OptLevel.NO_OPT,
          "basic", OptLevel.BASIC_OPT,
          "extended", OptLevel.EXTENDED_OPT,
          "all", OptLevel.ALL_OPT);

  /** Opens a variant, or the first model if its name is null. Close the options only after the session. */
  public static OrtSession open(OrtEnvironment env, SessionOptions options, Path sessionFile, String variant)
      throws IOException, JSONException, OrtException {
    JSONObject file = new JSONObject(new String(Files.readAllBytes(sessionFile), StandardCharsets.UTF_8));
    // An older onnxruntime would ignore the settings that it doesn't know, and with them the plan.
    if (release(env.getVersion()) < release(file.getString("min_onnxruntime"))) {
      throw new OrtException("The model needs onnxruntime " + file.getString("min_onnxruntime") + " or later.");
    }
    options.setOptimizationLevel(LEVELS.get(file.getString("graph_optimization_level")));
    options.setIntraOpNumThreads(file.getInt("intra_op_num_threads"));
    for (Map.Entry<String, String> entry : strings(file.getJSONObject("session_config")).entrySet()) {
      options.addConfigEntry(entry.getKey(), entry.getValue());
    }
    JSONArray providers = file.getJSONArray("providers");
    for (int at = 0; at < providers.length(); at++) {
      JSONObject provider = providers.getJSONObject(at);
      addProvider(options, provider.getString("name"), strings(provider.getJSONObject("options")));
    }
    JSONArray models = file.getJSONArray("models");
    for (int at = 0; at < models.length(); at++) {
      JSONObject model = models.getJSONObject(at);
      if (variant == null || variant.equals(model.getString("variant"))) {
        return env.createSession(sessionFile.resolveSibling(model.getString("file")).toString(), options);
      }
    }
    throw new OrtException(sessionFile + " has no variant " + variant + ".");
  }

  /** Adds a provider that the package was built with. Java has a method for each. */
  private static void addProvider(SessionOptions session, String name, Map<String, String> options)
      throws OrtException {
    switch (name) {
      case "QNNExecutionProvider" -> session.addQnn(options);
      case "WebGpuExecutionProvider" -> session.addWebGPU(options);
      case "CoreMLExecutionProvider" -> session.addCoreML(options);
      case "XnnpackExecutionProvider" -> session.addXnnpack(options);
      default -> throw new OrtException("Add a case for " + name + " to LoadExport.addProvider.");
    }
  }

  private static Map<String, String> strings(JSONObject object) throws JSONException {
    Map<String, String> strings = new HashMap<>();
    for (Iterator<String> keys = object.keys(); keys.hasNext(); ) {
      String key = keys.next();
      strings.put(key, object.getString(key));
    }
    return strings;
  }

  private static int release(String version) {
    String[] numbers = version.split("\\.");
    return 1000 * Integer.parseInt(numbers[0]) + Integer.parseInt(numbers[1]);
  }
}
